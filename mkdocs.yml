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
      - Flax NNX: nnx.md
      - Flax Linen: linen.md
      - Equinox: equinox.md
      - Check your device: check-device.md
      - Examples: examples.md
  - Switching to gradtx:
      - From Optax: migrating.md
      - From PyTorch and Keras: porting.md
      - Importing state: importing.md
  - Building an optimizer:
      - Building a chain: chains.md
      - Choosing an optimizer: optimizers.md
      - Muon and SOAP: matrices.md
      - Learning-rate schedules: schedules.md
      - Parameter groups: groups.md
      - Scanned layers: layers.md
      - Per-layer learning rates: rates.md
      - Gradient accumulation: accumulation.md
      - Config files: configs.md
      - Writing an optimizer: rules.md
  - Speed and memory:
      - Fused kernels and packing: fused.md
      - Reducing memory: memory.md
      - Mixed precision and compressed state: precision.md
      - Row-sparse updates: sparse.md
      - Several devices and hosts: devices.md
  - During a run:
      - Saving and resuming: checkpoints.md
      - Changing the model or optimizer: changing.md
      - Debugging NaNs and loss spikes: debugging.md
  - Reference:
      - Performance: performance.md
      - API: api.md
      - Checkpoint format: checkpoint-format.md
  - Development:
      - Contributing: contributing.md
      - Architecture: architecture.md
