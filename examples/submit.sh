#!/usr/bin/env bash
# submit.sh LEADER SOURCE SINK TABLE: copies a table with grpcurl and jq, and prints the run's summary.
# With TLS, swap -plaintext for: -cacert ca.pem -H "authorization: Bearer $TRANCHE_TOKEN"
set -euo pipefail

leader=$1
call() { grpcurl -plaintext -d @ "$leader" "tranche.v1.RunService/$1"; }

jq -n --arg source "$2" --arg sink "$3" --arg table "$4" \
  '{job: {source: $source, sink: $sink, tables: [{from: $table}], settings: {mode: "MODE_REPLACE"}}}' |
  call Submit | call WatchRun | jq -s 'last.run'
