"""Running on several cores."""
