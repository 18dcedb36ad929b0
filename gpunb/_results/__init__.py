"""What measurements give: frozen values that can be shown, plotted, saved and read back."""
