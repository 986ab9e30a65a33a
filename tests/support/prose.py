"""Random replies in which nothing is meant as markup, though they are full of Markdown's and TeX's characters.

Left out is text that is the same as real markup, character for character: `*word*` or `$x$` between spaces, or a line
that starts with `* ` or `# ` and goes on in words.
"""

# The unusual punctuation is meant.
# ruff: noqa: RUF001

import re

# In a template, each of these capitals stands for a random choice.
SLOTS = {
    "N": "0 1 2 5 12 45 100 3.14 1,200 9.99 2024",
    "V": "a b n x y r",
    "W": "abc foo temp build user_id name test data myVar config",
    "U": "HOME PATH USER PWD MY_DIR",
    "O": "+ - * / ** ^ % = < >",
    "D": "$ $$ $$$ $$$$",
}
PHRASES = {
    "prices": r"""
        $N ¦ N$ ¦ N $ ¦ US$N ¦ $N-$N ¦ $N–$N ¦ $N/$N ¦ $N to $N ¦ ($N) ¦ $N+$N=$N ¦ $N O $N ¦ $Nk ¦ ~$N ¦
        $N/month ¦ -$N ¦ N$ O N$ ¦ N $ = N € ¦ D ¦ D - D ¦ D-D ¦ D/D ¦ D or D ¦ D, D, D ¦ (D) ¦ D (cheap) ¦
        D = N-N ¦ Price: D ¦ $N* ¦ R$ N ¦ "D"
    """,
    "shell": r"""
        $U ¦ $U/$W ¦ ${U}_${W} ¦ $U:$U ¦ $(W) ¦ $(W)/$(W) ¦ "$@" ¦ "$*" ¦ $# ¦ $? ¦ $_ ¦ kill $$ ¦ /tmp/W.$$ ¦
        $((V*V*N)) ¦ $V=$V ¦ $W=$(W) ¦ $W->W ¦ $("#W") ¦ awk '{print $1*$2,$NF}' ¦ W | W || W ¦ 2>&1 ¦ >> W.log ¦
        >/dev/null ¦ ~/W ¦ ls *.W ¦ rm W* ¦ -name '*W*' ¦ grep "*W*" ¦ **/*.W ¦ W/**/W/* ¦ *_W.* ¦ *W*.py ¦
        -exec W {} \; ¦ \( -name W \) ¦ W \ ¦ #!/bin/sh ¦ $A$1:$B$2 ¦ =SUM($A1:$B1) ¦ >>> W(V) ¦ $ W --W ¦
        `W' and `W' ¦ LIKE '_V_%' ¦ * * * * * W ¦ */5 * * * *
    """,
    "regexes": r"""
        s/\(W\)/V/ ¦ s/\(V\)\(V\)/\2\1/g ¦ '\(W\)' ¦ \(W\|W\) ¦ \(.*\) ¦ \([0-9]*\) ¦ \(\d+\) ¦ \[\w+\] ¦
        \[.*?\] ¦ \[W\] ¦ \[N\] ¦ ^W$ ¦ ^V$|^V$ ¦ ^\d+$|^\s*$ ¦ V*V*V ¦ .*W.* ¦ (V|V)* ¦ \*\*W\*\* ¦ \\ ¦ \. ¦
        [^_]*_ ¦ \(VV\)* ¦ s/\$1/V/ ¦ V\{2,3\}
    """,
    "paths": r"""
        C:\ ¦ C:\W\ ¦ C:\W\_W_\W ¦ C:\Program Files\ ¦ C:\Program Files (x86)\W\ ¦ \\W\c$\W ¦ ..\W\ ¦ W\ ¦ %U%\ ¦
        D:\*.* ¦ C:\$Recycle.Bin ¦ C:\W\[old]\[new]\ ¦ C:\(W)\(W)\ ¦ /_W_/W ¦ /W/__W__/ ¦ ~$W.docx ¦
        Ann <W@example.com> ¦ https://a.invalid/_W_/V*V*V?W=$N&amp;V=~~V~~
    """,
    "identifiers": r"""
        __W__ ¦ _W ¦ W_W_W ¦ '_V_' ¦ "_W_" ¦ W._W_ ¦ W(_V, V_) ¦ W(*args, **kwargs) ¦ char **W ¦ int *V, *V ¦
        (void*)V ¦ V=_V_ ¦ List<W> ¦ <W> ¦ </W> ¦ &W; ¦ &lt; ¦ &#N; ¦ W[V](V) ¦ W[V][V] ¦ W[V]() ¦ W![V]() ¦ C# ¦
        #W ¦ #N ¦ /* W */ ¦ /** W */ ¦ ~~V ¦ [ ]
    """,
    "arithmetic": r"""
        N O N ¦ NONON ¦ VOVOV ¦ N*V*V ¦ (VOV)*(VOV)*V ¦ V**N + V**N ¦ N * N * N = N ¦ |V| O |V| ¦ V_1*V_2*V_3 ¦
        >= N ¦ > N ms ¦ >N ¦ N% ¦ ~N ¦ p < .05* ¦ -N ¦ # of W
    """,
    "emoticons": r"""
        ^_^ ¦ -_- ¦ >_< ¦ >.< ¦ T_T ¦ o_O ¦ *_* ¦ *-* ¦ :* ¦ :-* ¦ >:( ¦ <3 ¦ \o/ ¦ $_$ ¦ (*^_^*) ¦ (*^ω^*) ¦
        (*´ω`*) ¦ (´・ω・`) ¦ ¯\_(ツ)_/¯ ¦ m(_ _)m ¦ yay~~ ¦ ~~~ W ~~~ ¦ 👍🏽 ¦ *️⃣ ¦ f*** ¦ s**t ¦ ****N ¦ ***-**-N ¦
        ________ ¦ don`t
    """,
    "other scripts": r"""
        长*宽*高 ¦ 总价=单价*数量*折扣 ¦ 价格是$N，优惠$N。 ¦ 好的~~谢谢~~ ¦ 「W_W」です ¦ N*N個 ¦ 가격은 $N입니다 ¦
        ราคา N$ ¦ السعر N$ أو N$ ¦ مرحبا بالعالم! ¦ המחיר $N ¦ שלום_עולם_טוב ¦ цена N$
    """,
    "words": "the ¦ and ¦ or ¦ it costs ¦ Then run ¦ see ¦ for example ¦ which gives ¦ is not ¦ Note: ¦ it's",
}
BLOCKS = ["N\n* N", "  N\n* N\n-----\n N", "N\n+ N\n- N\n= N", "V\n* (V + N)", "W = W\n  * W", "|V|\n--", "*", "#", ">"]
# A reply writes `$5` or `5$`, and not both, as `$5, 10$` is a formula.
SIGN_FIRST, SIGN_LAST = r"\$[^ ]", r"N ?\$"
JOINTS = [" ", " ", " ", ", ", ". ", "; ", " and ", "\n", "\n", "\n\n"]


def filled(rng, template):
    """A capital that is part of a word, as in `Price` or `SUM`, stays."""

    def choose(slots):
        return "".join(rng.choice(SLOTS[slot].split()) for slot in slots[0])

    return re.sub(r"(?<![A-Z])[NVWUOD]+(?![A-Za-jl-z]|:\\)", choose, template)


def random_prose(rng):
    kinds = rng.choices(list(PHRASES), k=2)  # the marks of one kind are the likeliest to pair up
    templates = [each.strip() for kind in [*kinds, "words"] for each in PHRASES[kind].split("¦")]
    unused = rng.choice([SIGN_FIRST, SIGN_LAST, SIGN_LAST])
    templates = [template for template in templates if not re.search(unused, template)]
    phrases = [filled(rng, template) for template in rng.choices(templates, k=rng.randint(1, 8))]
    text = phrases[0] + "".join(rng.choice(JOINTS) + phrase for phrase in phrases[1:])
    return text + (f"\n\n{filled(rng, rng.choice(BLOCKS))}" if rng.random() < 0.15 else "")
