# For a runner that has the target GPU and tuneship. The recipe publishes to mlflow://support-bot.
name: ship
on:
  push:
    branches: [main]
concurrency: ship
jobs:
  ship:
    runs-on: [self-hosted, linux]
    env:
      MLFLOW_TRACKING_URI: ${{ vars.MLFLOW_TRACKING_URI }}
      MLFLOW_TRACKING_TOKEN: ${{ secrets.MLFLOW_TRACKING_TOKEN }}
    steps:
      - uses: actions/checkout@v4
      # Outside the checkout, so that the next job finds the cached steps.
      - run: tuneship run recipe.yaml --out "$HOME/tuneship" --json > run.json
      # The first release has no baseline, so the limit decides whether it is promoted.
      - run: >
          tuneship gate "$(jq -r .manifest run.json)" --measure
          --baseline mlflow://support-bot@production --limit ttft.p95=500
          --junit gate.xml --summary "$GITHUB_STEP_SUMMARY" --promote production
