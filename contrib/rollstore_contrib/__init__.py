"""What stands on top of Rollstore's public API: data in and out, trainers, hooks, Trinity and the demo."""
