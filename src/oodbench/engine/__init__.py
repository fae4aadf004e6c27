"""The one training loop, which every algorithm and optimizer runs on."""
