"""Pages built as common kinds of site build theirs, each with what a reader of it must get and can do without."""

from typing import NamedTuple

SENTENCES = (
    "The pump ran well all summer, but since the first frost it hums for a minute, clicks, and stops.",
    "I have cleaned the filter, checked the fuse, and let the air out of the pipe, all to no effect.",
    "According to the manual, the motor cuts out when it is too hot, though the housing feels cold.",
    "It stands in a dry shed, about four metres above the water, and is seldom used at night.",
)


def prose(paragraphs, mark="Opening words."):
    body = "".join(f"<p>{' '.join(SENTENCES[each % 2 :])}</p>" for each in range(paragraphs))
    return f"<p>{mark} {SENTENCES[0]}</p>{body}<p>{SENTENCES[3]} Closing words.</p>"


def links(*labels):
    return "<ul>" + "".join(f"<li><a href='/{index}'>{label}</a>" for index, label in enumerate(labels)) + "</ul>"


REPLIES = {"bruno": "Swap the capacitor.", "chidi": "Mine had ice in the foot valve, so thaw that.", "dana": "Same!"}
POST = prose(6)
TITLE = "Pump stops after a minute"
MENU = f"<header><a href=/>Example</a><nav>{links('Site menu', 'Sport', 'Culture', 'Sign in')}</nav></header>"
FOOTER = (
    f"<footer><p>Small print: 2026 Example Ltd, registered in Leeds. All rights reserved.</p>{links('Jobs')}</footer>"
)
COOKIES = """<div id=cookieBanner style="position: fixed; bottom: 0"><p>We value your privacy, and share what we learn
with 814 partners, who use it to choose adverts.</p><button>Accept all</button></div>"""


def replies(template):
    return "".join(template.format(name=name, text=text) for name, text in REPLIES.items())


def thread(template):
    return template.format(name="alma", text=POST) + replies(template)


class Layout(NamedTuple):
    body: str
    read: tuple  # in this order
    left_out: tuple = ()

    @property
    def html(self):
        return f"<!doctype html><meta charset=utf-8><title>{TITLE}</title>{COOKIES}{MENU}{self.body}{FOOTER}"


FURNITURE = ("Site menu", "Small print", "We value your privacy")
ARTICLE = (TITLE, "Opening words.", "Closing words.")
DISCUSSION = (*ARTICLE, *(words for reply in REPLIES.items() for words in reply))

PHPBB_POST = """<div class="post bg2"><div class=inner><dl class=postprofile><dt><a href=/u>{name}</a><dd>Posts: 12</dl>
<div class=postbody><h3><a href=#p>Re: pump</a></h3><div class=content>{text}</div></div></div></div>"""
VBULLETIN_POST = """<table class=tborder><tr><td class=alt2><a class=bigusername href=/u>{name}</a>
<td class=alt1><div>{text}</div></table>"""
DISCOURSE_POST = """<div class=topic-post><article><div class=topic-meta-data><a href=/u>{name}</a></div>
<div class=cooked>{text}</div><nav class=post-controls><button>Like</button></nav></article></div>"""
REDDIT_COMMENT = """<x-comment style="display: block"><template shadowrootmode=open><details open><summary>
<slot name=meta></slot></summary><slot></slot></details></template>
<a slot=meta href=/u>{name}</a><p>{text}</p></x-comment>"""
NEWS_COMMENT = """<tr class="athing comtr"><td><table><tr><td class=ind><td class=default><span class=comhead>
<a href=/u>{name}</a></span><div class=comment><div class=commtext>{text}</div><a href=/r>reply</a></div></table>"""
ANSWER = """<div class=answer><div class=votecell>7</div><div class=user-details><a href=/u>{name}</a></div>
<div class="s-prose js-post-body"><p>{text}</p></div></div>"""
ISSUE_COMMENT = """<div class=TimelineItem><div class=timeline-comment-header><a href=/u>{name}</a> commented</div>
<table><tr><td class="comment-body markdown-body">{text}</table></div>"""
BLOG_COMMENT = """<li class=comment><div class=comment-body><footer class=comment-meta><b>{name}</b> says:</footer>
<p>{text}</p></div>"""
REVIEW = "<div class='a-section review'><span class=a-profile-name>{name}</span><div>{text}</div></div>"
UNNAMED = "<div class=css-1x9k><a class=css-77q href=/u>{name}</a><div>{text}</div><footer>Like</footer></div>"
TEASER = """<article><h3><a href=/t>Ten uses for a {thing}</a></h3><p>Teaser: our writer spent 3 weeks with one, and
came away surprised at how much it can do.</p></article>"""

LAYOUTS = {
    "phpBB": Layout(f"<div id=page-body><h2 class=topic-title>{TITLE}</h2>{thread(PHPBB_POST)}</div>", DISCUSSION),
    "vBulletin": Layout(f"<b>{TITLE}</b><div id=posts>{thread(VBULLETIN_POST)}</div>", DISCUSSION),
    "Discourse": Layout(f"<h1>{TITLE}</h1><div class=post-stream>{thread(DISCOURSE_POST)}</div>", DISCUSSION),
    "Reddit": Layout(
        f"""<main><h1>{TITLE}</h1><div class=md>{POST}</div><div>{replies(REDDIT_COMMENT)}</div></main>
        <aside><h2>Rules</h2><p>Be kind to beginners.</p></aside>""",
        (*DISCUSSION, "Be kind"),
    ),
    "Hacker News": Layout(
        f"""<center><table id=hnmain><tr><td><table class=fatitem><tr><td><a href=/i>{TITLE}</a>
        <tr><td><div class=toptext>{POST}</div></table>
        <table class=comment-tree>{replies(NEWS_COMMENT)}</table></table>""",
        DISCUSSION,
    ),
    "Stack Overflow": Layout(
        f"""<div id=content><h1>{TITLE}</h1><div id=sidebar>{links("Hot question")}</div><div id=mainbar role=main>
        <div class=question><div class="s-prose js-post-body">{POST}</div></div>
        <div id=answers><h2>3 Answers</h2>{replies(ANSWER)}</div></div></div>""",
        (*DISCUSSION, "Hot question"),
    ),
    "GitHub issue": Layout(
        f"""<main><h1>{TITLE}</h1><div class="Layout Layout--sidebarPosition-end"><div class=js-discussion>
        {thread(ISSUE_COMMENT)}</div><div class=Layout-sidebar>Assignees <a href=/u>erin</a></div></div></main>""",
        (*DISCUSSION, "erin"),
    ),
    "blog with comments outside main": Layout(
        f"""<div class=has-sidebar><main><article><h1>{TITLE}</h1><div class=entry-content>{POST}</div></article></main>
        <div id=comments><ol>{replies(BLOG_COMMENT)}</ol></div></div>""",
        DISCUSSION,
    ),
    "blog with one short comment": Layout(
        f"""<article><h1>{TITLE}</h1>{prose(12)}</article>
        <aside class=commentList><a href=/u>bruno</a> <span>Wrong.</span></aside>""",
        (*ARTICLE, "bruno Wrong."),
    ),
    "thread with generated class names": Layout(
        f"<div><h1>{TITLE}</h1>{thread(UNNAMED)}</div>", (*DISCUSSION[:-2], "dana\nSame!")
    ),
    "product with reviews": Layout(
        f"""<div id=dp><h1>{TITLE}</h1><div id=buybox><span class=price>$149</span><button>Add to basket</button></div>
        <div id=productDescription>{POST}</div><div id=customerReviews>{replies(REVIEW)}</div></div>""",
        (TITLE, "$149", *DISCUSSION[1:]),
    ),
    "product with its price in a sidebar": Layout(
        f"<main><h1>{TITLE}</h1>{POST}</main><aside><b>$149</b><button>Buy</button></aside>", (*ARTICLE, "$149")
    ),
    "news": Layout(
        f"""<div class=ticker>{links("Storm nears coast", "Bank holds rates")}</div>
        <main><article><header><h1>{TITLE}</h1>
        <p class=byline>By Alma Roth, 3 May</p></header><div class=article-body>{POST}</div></article>
        <section class=related-stories><h2>More stories</h2>{TEASER.format(thing="hose")}{TEASER.format(thing="tap")}
        </section><form class=newsletter><p>Get our best stories in your inbox, each day at 7.</p></form></main>""",
        (TITLE, "By Alma Roth", *ARTICLE[1:]),
        ("Storm nears coast", "Teaser", "your inbox"),
    ),
    "documentation": Layout(
        f"""<div class=sidebar>{links("Installing", "Upgrading")}</div><div role=main><h1>{TITLE}</h1>{prose(2)}
        <aside class=warning>Unplug it first.</aside><pre>pump --reset\n  <span class=comment># twice</span></pre>
        <div class=extra><table><tr><td>E4<td>Dry run</table></div>{prose(2, "Then.")}</div>""",
        (*ARTICLE, "Unplug it first.", "pump --reset\n  # twice", "E4\tDry run", "Then."),
        ("Upgrading",),
    ),
    "wiki": Layout(
        f"""<main><h1>{TITLE}</h1><div id=mw-content-text><table class=infobox><tr><th>Invented<td>1851</table>{POST}
        <h2>See also</h2>{links("Siphon")}
        <h2>References</h2><ol class=references><li>Roth (1999), page 4.</ol></div></main>""",
        (TITLE, "Invented\t1851", *ARTICLE[1:], "Siphon", "Roth (1999)"),
    ),
    "recipe for cookies": Layout(
        f"""<main><h1>{TITLE}</h1>{POST}
        <div class="card cookie-recipe"><ul><li>200 g butter<li>2 eggs</ul></div></main>""",
        (*ARTICLE, "200 g butter"),
    ),
    "list of links": Layout(
        f"<div><p>{SENTENCES[0]}</p></div><div class=menu>{links(*(f'{TITLE}, part {n}' for n in range(30)))}</div>",
        (SENTENCES[0], "part 0", "part 29"),
    ),
}
