"""The Celery app, its tasks, and the reconciler that feeds them."""
