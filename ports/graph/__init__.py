"""What is neutral between the frameworks."""
