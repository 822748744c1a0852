site_name: fcm-jax
theme:
  name: readthedocs
nav:
  - index.md
  - first-steps.md
  - photos.md
  - models.md
  - data.md
  - training.md
  - using-a-model.md
  - own-network.md
  - gradient-flow.md
  - studies.md
  - results.md
  - performance.md
  - gpu.md
  - reference.md
  - development.md
validation:
  omitted_files: warn
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            members_order: source
            separate_signature: true
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
