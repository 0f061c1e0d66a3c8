site_name: jaxquant
strict: true
theme: readthedocs
validation: { anchors: warn, omitted_files: warn }
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_source: false
            # Types come from the signatures, so docstrings do not repeat them.
            docstring_options: { warn_missing_types: false }
nav:
  - index.md
  - quantizing.md
  - libraries.md
  - tuning.md
  - training.md
  - static.md
  - files.md
  - checkpoints.md
  - serving.md
  - onnx.md
  - litert.md
  - sharding.md
  - accelerators.md
  - operators.md
  - benchmarks.md
  - moving.md
  - api.md
  - architecture.md
