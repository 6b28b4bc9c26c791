"""Forms for TPUs."""
