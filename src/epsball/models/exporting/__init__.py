"""Writing a model in forms that need no epsball. Each is loaded again, and its outputs checked against ours."""
