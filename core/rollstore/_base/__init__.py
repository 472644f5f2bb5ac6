"""What every layer needs: errors, checks of arguments, waiting, signals and hidden passwords."""
