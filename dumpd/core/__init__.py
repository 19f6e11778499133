"""What every package uses: errors, the environment's variables, and the wording of messages."""
