"""A rehearsal inside the job's process: it marks the ledger at each step, and hands back what this rank saw."""

import collections
import traceback
from collections.abc import Mapping
from typing import TYPE_CHECKING, cast

from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from neuron_hf import backend
from neuron_hf.monitoring import causes
from neuron_hf.monitoring.summary import SETTLING_STEPS
from neuron_hf.rehearsal import compiler, findings, memory, progress, schema, unreached
from neuron_hf.rehearsal.given_data import GivenData
from neuron_hf.rehearsal.jobs.driver import Driver

if TYPE_CHECKING:
    from transformers import Trainer, TrainerState, TrainingArguments

    from neuron_hf.rehearsal.lengths import LengthWatch


class Rehearsal(Driver):
    def __init__(self, options: Mapping[str, int]) -> None:
        super().__init__(options)
        self.steps = options["steps"]
        self._trainer: Trainer | None = None
        self._lengths: LengthWatch | None = None
        self._memory = memory.MemoryWatch()
        self._marks: list[tuple[str, collections.Counter[str]]] = []
        self._steps_done = 0
        self._each_step: list[dict[str, int]] = []
        self._step_began: collections.Counter[str] = collections.Counter()
        self._given = GivenData()
        self._data: schema.Survey | None = None
        self._first_late: int | None = None
        self._first_evaluation: range | None = None  # its programs, if they are not late
        self._excused = findings.tally()  # the waits of settling and of saving
        backend.record_sources()
        register_optimizer_step_pre_hook(self._before_optimizer)
        register_optimizer_step_post_hook(lambda *_: self._memory.enter(memory.PASSES))

    def before_training(self, trainer: "Trainer") -> None:
        from transformers import TrainerCallback

        from neuron_hf.rehearsal.lengths import LengthWatch

        if trainer.args.device.type != backend.DEVICE:
            raise RuntimeError(f"The job trains on {trainer.args.device}, not on the device. Remove `use_cpu`.")
        watch, lengths, mark, excused = self._memory, LengthWatch(trainer), self._mark, self._excused
        self._trainer, self._lengths, evaluated, resume = trainer, lengths, self._evaluated, self._resume
        try:
            self._data = self._given.survey(trainer)
        except Exception as error:  # the trainer has taken this data, so the job must not fail of it
            self.notes.append(f"The lengths of its data could not be read ({type(error).__name__}).")
        progress.mark("planning and compiling")

        class Phases(TrainerCallback):
            def on_train_begin(self, args: "TrainingArguments", *_: object, **__: object) -> None:
                watch.find_holders()  # sharding has replaced the weights
                watch.end_warm_up()
                if args.eval_on_start:
                    watch.enter(memory.EVALUATION)

            def on_step_begin(self, args: "TrainingArguments", state: "TrainerState", *_: object, **__: object) -> None:
                if state.global_step == 0:
                    mark("start")
                    progress.mark("step 1")
                if watch.phase != memory.FIRST_PASS:
                    watch.enter(memory.PASSES)
                lengths.step = state.global_step + 1

            def on_pre_optimizer_step(self, *_: object, **__: object) -> None:
                watch.enter(memory.OPTIMIZER)  # its state is made before its own hook fires

            def on_step_end(self, *_: object, **__: object) -> None:
                watch.enter(memory.EVALUATION if trainer.args.eval_strategy != "no" else memory.PASSES)
                lengths.step = None
                self.on_log()

            def on_log(self, *_: object, **__: object) -> None:
                self.before_saving = findings.tally("sync", "fallback")

            on_epoch_end = on_log

            def on_evaluate(self, *_: object, **__: object) -> None:
                evaluated(trainer)
                self.on_log()
                resume()

            def on_save(self, *_: object, **__: object) -> None:
                excused.update(findings.tally("sync", "fallback") - self.before_saving)
                self.on_log()
                resume()

            def on_train_end(self, *_: object, **__: object) -> None:
                self.on_save()  # the best model may have been loaded, which happens once

        watch.find_holders()
        watch.begin_warm_up()
        trainer.add_callback(Phases())

    def _evaluated(self, trainer: "Trainer") -> None:
        from neuron_hf.trainer_patches.trainer.fixed.eligibility import compiles_at_first_evaluation

        if self._first_evaluation is None and self._marks and compiles_at_first_evaluation(trainer):
            self._first_evaluation = range(self._marks[-1][1]["programs"], len(backend.programs()))
            self._mark("evaluation")

    def _resume(self) -> None:
        """What has happened since the last step is no part of the next, as in the run's own summary."""
        self._step_began = _totals()

    def after_step(self) -> None:
        self._steps_done += 1
        self._mark(str(self._steps_done))
        self._each_step.append({key: count - self._step_began[key] for key, count in _totals().items()})
        self._resume()
        progress.mark(f"step {self._steps_done} of {self.steps} is done")
        if self._steps_done == SETTLING_STEPS:
            self._first_late = len(backend.programs())
            self._excused.clear()
            self._excused.update(findings.tally("sync", "fallback"))

    def result(self, error: BaseException | None) -> schema.RankResult:
        self._mark("end")
        programs, trainer, lengths = backend.programs(), self._trainer, self._lengths
        first_late, recurring = len(programs), findings.tally("attention")
        if self._first_late is not None:
            first_late = self._first_late
            recurring += findings.tally("sync", "fallback") - self._excused
        late = [index for index in range(first_late, len(programs)) if index not in (self._first_evaluation or ())]
        accumulates = trainer is not None and trainer.args.gradient_accumulation_steps > 1
        if skipped := None if error else unreached.here():
            self.notes.append(f"The script was stopped at {skipped.after}. What follows was read, and not run.")
        earlier = [collections.Counter(), *(totals for _, totals in self._marks)]
        return {
            "error": "".join(traceback.format_exception_only(error)).strip() if error else None,
            "notes": self.notes,
            "output_folders": list(map(str, self.output_folders)),
            "run": {
                "name": trainer.args.run_name if trainer else None,
                "trainer": type(trainer).__name__ if trainer else None,
                "path": lengths.path if lengths else None,
                "path_reason": lengths.reason if lengths else None,
                "steps": self._steps_done,
                "planned_steps": trainer.state.max_steps if trainer else None,
                "by_epochs": trainer is not None and trainer.args.max_steps <= 0,
                "has_adapter": trainer is not None and hasattr(trainer.model, "peft_config"),
            },
            "steps": self._each_step,
            "data": self._data,
            "typos": skipped.typos if skipped else [],
            "timeline": [
                (name, {key: totals[key] - last[key] for key in totals})
                for (name, totals), last in zip(self._marks, earlier, strict=False)
            ],
            "findings": findings.collect(programs, late, recurring, lengths.path if lengths else None),
            "programs": [
                _shown(program, cause) for program, cause in zip(programs, causes.since(programs, 0), strict=True)
            ],
            "graphs": compiler.graphs(),
            "memory": self._memory.result(error, accumulates, projects=bool(lengths and lengths.missed_the_largest())),
            "padding": cast(schema.Padding, lengths.result()) if lengths else None,
        }

    def _before_optimizer(self, optimizer: Optimizer, *_: object) -> None:
        if self._memory.phase == memory.SET_UP:  # the script has a loop of its own, and this was its first pass
            self._memory.find_holders()
            self._memory.phase = memory.PASSES
        self._memory.add_optimizer(optimizer)
        self._memory.enter(memory.OPTIMIZER)

    def _mark(self, name: str) -> None:
        self._marks.append((name, _totals()))


def _totals() -> collections.Counter[str]:
    programs = backend.programs()
    totals = collections.Counter(backend.counters()._asdict())
    del totals["disk_hits"]
    totals["bf16_flops"] = sum(program.launches * program.flops.get("bfloat16", 0) for program in programs)
    totals["graph_nodes"] = sum(program.nodes for program in programs)
    return totals


def _shown(program: backend.Program, cause: causes.Cause) -> schema.Program:
    return {
        "kind": program.kind,
        "what": cause.what,
        "change": cause.change,
        "line": causes.short_line(cause.line or "unknown"),
        "launches": program.launches,
    }
