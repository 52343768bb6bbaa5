"""Programs that the tests run in pods, and images for them."""
