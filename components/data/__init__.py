"""From a team's files to the validated lake."""
