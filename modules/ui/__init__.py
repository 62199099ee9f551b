"""The page. Each feature has a folder, with its Python, JavaScript, HTML and CSS."""
