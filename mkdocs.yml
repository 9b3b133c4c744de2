site_name: sm_crossed
hooks:
  - docs/docstrings.py
exclude_docs: |
  *.py
  __pycache__/
validation:
  anchors: warn
nav:
  - index.md
  - Tutorials:
      - tutorial-reading-times.md
      - tutorial-explained-variance.md
      - tutorial-factorial.md
      - tutorial-schools.md
      - tutorial-accuracy.md
      - tutorial-counts.md
      - tutorial-clusters.md
      - tutorial-trial.md
      - tutorial-dropout.md
      - tutorial-diary.md
      - tutorial-time-course.md
      - tutorial-meta-analysis.md
  - Coming from:
      - from-lme4.md
      - from-glmer.md
      - from-nlme.md
      - from-mgcv.md
      - from-statsmodels.md
  - Models:
      - formulas-and-data.md
      - contrasts.md
      - generalised.md
      - further-families.md
      - latent.md
      - residuals.md
      - smooths.md
      - related-levels.md
      - meta-analysis.md
      - several-outcomes.md
      - large-models.md
  - Results:
      - inference.md
      - marginal-means.md
      - prediction.md
      - simulation.md
      - imputation.md
      - measures.md
      - saving.md
      - other-packages.md
  - reference.md
  - Inside:
      - method.md
      - method-generalised.md
      - benchmarks.md
      - development.md
