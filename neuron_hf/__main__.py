import sys

from neuron_hf.commands import main

sys.exit(main())
