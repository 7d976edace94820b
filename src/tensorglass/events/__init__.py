"""What happens while models run, for dumps and profiles to record."""
