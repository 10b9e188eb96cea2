"""Running an export and scoring it against its source."""
