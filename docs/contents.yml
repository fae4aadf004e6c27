# The site's navigation. A page that is missing here fails the build.
root: README
subtrees:
  - caption: Begin
    entries:
      - file: docs/tutorial
      - file: docs/from-domainbed
      - file: docs/glossary
  - caption: Guides
    entries:
      - file: docs/spec
      - file: docs/text-and-tables
      - file: docs/images
      - file: docs/datasets
      - file: docs/methods
      - file: docs/environment-inference
      - file: docs/running
      - file: docs/clusters
      - file: docs/verdicts
      - file: docs/reports
      - file: docs/export
      - file: docs/write-a-method
      - file: docs/plugins
      - file: docs/architecture
  - caption: Reference
    entries:
      - file: docs/commands
      - file: docs/keys
      - file: docs/reference
      - file: docs/api
      - file: docs/store
      - file: docs/citing
      - file: CHANGELOG
  - caption: Measured
    entries:
      - file: docs/results
      - file: docs/performance
