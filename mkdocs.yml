site_name: gradtx
theme:
  name: material
  font: false
  features: [content.code.copy]
exclude_docs: "*.py"
markdown_extensions: [tables, pymdownx.highlight, pymdownx.superfences]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
            docstring_section_style: list
nav:
  - index.md
  - migrating.md
  - porting.md
  - optimizers.md
  - schedules.md
  - groups.md
  - fused.md
  - memory.md
  - precision.md
  - sparse.md
  - devices.md
  - checkpoints.md
  - examples.md
  - performance.md
  - architecture.md
  - api.md
