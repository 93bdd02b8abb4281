# `make docs` fills docs_dir and builds the site with Zensical, which reads MkDocs's format.
site_name: recbole-spectral
docs_dir: build/manual
site_dir: build/site
use_directory_urls: false  # The pages open without a web server.

theme:
  font: false  # No remote fonts.
  features: [content.code.copy, navigation.footer, navigation.sections]

extra_css: [docs/site.css]

nav:
  - Overview: README.md
  - Tutorials:
      - docs/tutorial-research.md
      - docs/tutorial-production.md
  - Guide:
      - docs/models.md
      - docs/training.md
      - docs/novelty.md
      - docs/cold-start.md
      - docs/commands.md
      - docs/experiments.md
      - docs/recommending.md
      - docs/extending.md
      - docs/configuration.md
      - docs/data.md
      - docs/checkpoints.md
      - docs/recbole.md
  - Measurements:
      - docs/results.md
      - docs/performance.md
  - Reference:
      - docs/reference/api.md
      - docs/reference/config-keys.md
      - docs/reference/command-line.md
      - CHANGELOG.md
  - Development:
      - CONTRIBUTING.md
      - docs/architecture.md
      - docs/private-apis.md

validation:
  links:
    not_found: warn
    anchors: warn

markdown_extensions:
  - admonition
  - pymdownx.highlight
  - pymdownx.superfences
  - tables
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_style: google
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_root_full_path: true
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
