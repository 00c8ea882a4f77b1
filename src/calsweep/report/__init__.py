"""Pictures of results, and the page that holds them. They need the result tables alone."""
