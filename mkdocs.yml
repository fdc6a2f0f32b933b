site_name: gradtx
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections, navigation.footer]
extra_css: [style.css]
use_directory_urls: false  # So that the links also work in site/ opened from disk.
exclude_docs: "*.py"
validation:
  omitted_files: warn
  anchors: warn
markdown_extensions:
  - tables
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
hooks: [docs/reference.py]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            extensions: ["docs/plain_types.py"]
            heading_level: 3
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
            show_signature_annotations: true
            show_attribute_values: false
            line_length: 90
            docstring_section_style: list
            docstring_options:
              returns_multiple_items: false
              returns_named_value: false
nav:
  - Getting started:
      - Install and first steps: index.md
      - Flax and Equinox: frameworks.md
      - From Optax: migrating.md
      - From PyTorch and Keras: porting.md
      - Examples: examples.md
      - Check your device: check-device.md
  - Building an optimizer:
      - Building a chain: chains.md
      - Choosing an optimizer: optimizers.md
      - Muon and SOAP: matrices.md
      - Groups and rates: groups.md
      - Config files: configs.md
      - Writing an optimizer: rules.md
  - Speed and memory:
      - Memory and precision: memory.md
      - Fused kernels and packing: fused.md
      - Row-sparse updates: sparse.md
      - Several devices and hosts: devices.md
  - During a run:
      - Saving, changing, importing: checkpoints.md
      - Debugging NaNs and spikes: debugging.md
  - Reference:
      - Performance: performance.md
      - API: api.md
      - Checkpoint format: checkpoint-format.md
  - Development:
      - Contributing: contributing.md
      - Architecture: architecture.md
