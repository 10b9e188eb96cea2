"""The desktop window. It never imports torch: all heavy work goes through the worker."""
