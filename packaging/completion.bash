# shellcheck shell=bash
# Completion for bash, and for zsh after bashcompinit. It reads the program's --help, so it knows every flag.

_tandem() {
  local program=${1/#\~\//$HOME/} word=${COMP_WORDS[COMP_CWORD]} help words
  if ((COMP_CWORD == 1)); then
    help=$("$program" --help 2>/dev/null)
  elif [[ $word == -* ]]; then
    help=$("$program" "${COMP_WORDS[1]}" --help 2>/dev/null)
  else
    return 0 # The shell then offers files.
  fi
  if [[ $word == -* ]]; then
    words=$(grep -oE '^  -[-,a-zA-Z0-9]+' <<<"$help" | grep -oE -- '--[-a-z0-9]+')
  else
    words=$(sed -n 's/^  \([a-z][-a-z]*\)  .*/\1/p' <<<"$help")
  fi
  # shellcheck disable=SC2207  # zsh has no mapfile, and these words have no spaces.
  COMPREPLY=($(compgen -W "$words" -- "$word"))
}

complete -o default -F _tandem tandem
