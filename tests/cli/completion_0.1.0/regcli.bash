_regcli() {
    local line paths= word=$2
    COMPREPLY=()
    while IFS= read -r line; do
        if [[ $paths ]]; then COMPREPLY+=("${line%%$'\t'*}"); else paths=$line; fi
    done < <("${1/#\~/$HOME}" --complete "${COMP_WORDS[@]:1:COMP_CWORD-1}" "$word" 2>/dev/null)
    if [[ $paths == none ]]; then
        compopt +o default 2>/dev/null
    elif [[ $paths == folders ]]; then
        compopt +o default -o dirnames 2>/dev/null
    elif ((${#COMPREPLY[@]})); then
        compopt -o filenames 2>/dev/null
        while IFS= read -r line; do COMPREPLY+=("$line"); done < <(compgen -f -- "$word")
    fi
    return 0
}
complete -o default -F _regcli regcli
