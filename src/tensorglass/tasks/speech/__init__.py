"""Speech to text with Whisper: from a sound file or samples to timed segments and words."""
