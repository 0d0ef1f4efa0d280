site_name: pyro_urcd
strict: true
validation:
  anchors: warn
  omitted_files: warn
nav:
  - index.md
  - Jobs: [fitting.md, tables.md, uncertainty.md, simulating.md, posterior.md, guides.md, amortized.md, simulators.md, likelihoods.md]
  - Tools: [models.md, distributions.md, diagnostics.md, files.md, scale.md, papers.md]
  - benchmarks.md
  - reference.md
  - developing.md
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_source: false
            docstring_options: {warn_missing_types: false}
