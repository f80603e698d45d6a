"""Reading images and labels from the forms in which users keep them."""
