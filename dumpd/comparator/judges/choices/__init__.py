"""Top-k choices, such as a router makes: which differences are near-ties, and what a near-tie excuses."""
