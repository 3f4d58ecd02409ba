"""Table renderers for text, HTML and LaTeX."""
