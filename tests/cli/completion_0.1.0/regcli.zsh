#compdef regcli
_regcli() {
    local -a lines found
    local before=$compstate[nmatches]
    lines=("${(@f)$(${~words[1]} --complete "${(@)words[2,CURRENT-1]}" "$PREFIX" 2>/dev/null)}")
    compset -P 1 '--*='
    found=(${${lines[2,-1]//:/\\:}/$'\t'/:})
    found=(${found%:})
    _describe regcli found
    case $lines[1] in
        files) _files ;;
        folders) _files -/ ;;
    esac
    (( compstate[nmatches] > before ))
}
if [[ $zsh_eval_context[-1] == loadautofunc ]]; then
    _regcli "$@"
else
    (( $+functions[compdef] )) || { autoload -Uz compinit && compinit }
    compdef _regcli regcli
fi
