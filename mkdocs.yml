site_name: embrax
site_description: Functional neural networks on JAX, with PyTorch's layers and models
use_directory_urls: false
exclude_docs: site/*.py*
extra_css: [site/style.css]
hooks: [docs/site/pages.py]

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight]

validation:
  anchors: warn
  omitted_files: warn
  unrecognized_links: warn
not_in_nav: repository/

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 2}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            docstring_section_style: list
            extensions: [docs/site/doctests.py]
            filters: ["!^_(?!_call__)", "!^(tree_.*|checked|has_failed|after_step|arrays|merged|moment|with_variables|for_evaluation|module)$"]
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_root_full_path: false
            show_root_heading: true
            show_source: false
            docstring_options: {warn_missing_types: false, ignore_init_summary: true}

nav:
  - Start:
      - index.md
      - first-model.md
      - pytorch.md
      - equinox-and-flax.md
      - fine-tuning.md
      - recipes.md
      - troubleshooting.md
  - Build:
      - modules.md
      - Layers:
          - layers/linear.md
          - layers/convolution.md
          - layers/pooling.md
          - layers/normalization.md
          - layers/activations.md
          - layers/shape.md
          - layers/recurrent.md
          - layers/attention.md
          - layers/losses.md
          - layers/weight-norms.md
      - testing.md
  - Train:
      - data.md
      - training.md
      - checkpoints.md
      - accelerators.md
      - devices.md
      - workers.md
      - machines.md
      - performance.md
  - Load and ship:
      - pretrained.md
      - converted.md
      - generation.md
      - adapters.md
      - from-torch.md
      - deployment.md
      - records.md
      - file-format.md
  - Reference:
      - api.md
      - reference/embrax.md
      - reference/embrax.nn.md
      - reference/embrax.nn.functional.md
      - reference/embrax.nn.init.md
      - reference/embrax.nn.utils.md
      - reference/embrax.models.md
      - reference/embrax.metrics.md
      - reference/embrax.callbacks.md
      - reference/embrax.testing.md
  - Project:
      - CHANGELOG.md
      - CONTRIBUTING.md
      - architecture.md
