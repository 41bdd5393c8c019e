"""The few device shapes of a run, and how they are chosen. Nothing here touches the device."""
