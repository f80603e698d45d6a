"""Models by name from timm, transformers and torchvision, each with the preprocessing that its weights expect."""
