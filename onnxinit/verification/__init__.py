"""Judge a model by running it. The folder is not called `verify`, since that is a public function."""
