"""Self-contained HTML pages. Their templates, styles and scripts are in `templates/report/`."""
