# For a runner that has the target GPU and tuneship. The recipe publishes to mlflow://support-bot,
# and MLFLOW_TRACKING_URI is a CI/CD variable.
ship:
  tags: [gpu]
  resource_group: ship
  script:
    - tuneship run recipe.yaml --out "$HOME/tuneship" --json > run.json
    # The first release has no baseline, so the limit decides whether it is promoted.
    - >
      tuneship gate "$(jq -r .manifest run.json)" --measure
      --baseline mlflow://support-bot@production --limit ttft.p95=500
      --junit gate.xml --promote production
  allow_failure:
    exit_codes: 3  # inconclusive: nothing was promoted
  artifacts:
    when: always
    reports:
      junit: gate.xml
