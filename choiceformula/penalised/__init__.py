"""Ridge, the group lasso and best subset: fits that shrink or select among many variables."""
