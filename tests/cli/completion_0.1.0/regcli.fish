function __regcli_complete
    set -l words (commandline -opc)
    set -l word (commandline -ct)
    set -l flag (string match -r -- '^--[^=]*=' "$word")
    set -l lines ($words[1] --complete $words[2..] "$word" 2>/dev/null)
    for line in $lines[2..]
        printf '%s\n' "$flag$line"
    end
    set word (string replace -r -- '^--[^=]*=' '' "$word")
    set -l paths
    switch "$lines[1]"
        case files
            set paths (complete -C "__regcli_any_file $word")
        case folders
            set paths (complete -C "__regcli_any_file $word" | string match -- '*/')
    end
    for path in $paths
        printf '%s\n' "$flag$path"
    end
end
complete -c regcli -e
complete -c regcli -f -a '(__regcli_complete)'
