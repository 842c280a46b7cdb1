"""What a healthy step collects."""
