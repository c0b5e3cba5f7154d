# Runs the stages of a check, in the foreground or the background, and prints how long each took.
# Source it from a script that has `set -e`.

stage_logs=$(mktemp -d)
declare -A stage_pids

stop_stages() {
  for pid in "${stage_pids[@]}"; do
    kill -- "-$pid" 2>/dev/null || true
  done
  rm -rf "$stage_logs"
}

minutes() {
  printf '%d:%02d' $(($1 / 60)) $(($1 % 60))
}

# stage TITLE COMMAND...
stage() {
  local title=$1 began=$SECONDS
  shift
  echo "== $title"
  "$@"
  printf '%6s  %s\n' "$(minutes $((SECONDS - began)))" "$title" | tee -a "$stage_logs/times"
}

# start NAME TITLE COMMAND...  runs a stage in the background. Its output is shown by `finish NAME`.
start() {
  local name=$1 title=$2
  shift 2
  # Job control gives the stage a process group, so that a failure elsewhere can stop all of it.
  set -m
  stage "$title (in the background)" "$@" >"$stage_logs/$name.log" 2>&1 </dev/null &
  stage_pids[$name]=$!
  set +m
}

# finish NAME...  waits for these stages, and fails if one has failed.
finish() {
  local name status
  for name in "$@"; do
    status=0
    wait "${stage_pids[$name]}" || status=$?
    unset "stage_pids[$name]"
    cat "$stage_logs/$name.log"
    if [ $status -ne 0 ]; then
      echo "FAILED: $name" >&2
      return $status
    fi
  done
}

print_times() {
  echo "== Times, in minutes"
  cat "$stage_logs/times"
  printf '%6s  %s\n' "$(minutes $SECONDS)" "In all"
}
