"""What is shown to people, drawn as text, HTML or Markdown."""
