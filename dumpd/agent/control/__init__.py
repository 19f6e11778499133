"""The entry points `attach` and `record`, and the thread that obeys the controller."""
