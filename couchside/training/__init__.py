"""Train the shipped networks from public planning CTs. See docs/models.md."""
