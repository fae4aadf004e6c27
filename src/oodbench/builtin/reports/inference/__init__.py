"""The plots of environment inference (Mishra and Liu, 2022)."""
