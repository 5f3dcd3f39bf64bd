"""The role of each stored value, and the one policy that says whether it is learned."""
