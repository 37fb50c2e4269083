"""The paged latent cache, and the ops that put new tokens into it."""
