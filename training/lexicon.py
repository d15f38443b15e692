"""Everyday words, so that practice passages are spelt as English is."""

_FUNCTION_WORDS = (
    "the the the the a a an and and of of to to in in is is it was for on that with as at be but by I you he she we "
    "they my your his her our their this not or from have has had are were will would can do no so if all there what"
)
_COMMON = """
about above across add afternoon again against air almost alone along already also always among animal another answer
any apple area arm around arrive art ask autumn away baby back bad bag ball bank beach beautiful because become bed
before begin behind believe below best better between big bird birthday black blue board boat body book both bottle box
boy bread break breakfast bright bring brother brown build bus business buy cake call capital car care carry case cat
catch centre chair chance change check child children choose church city class clock close cloud code coffee cold
colour come company complete computer copy corner could country course cover cup current cut dance dark data daughter
day decide deep describe different difficult dinner direct dog door down dream dress drink during each early earth east
easy eat edge effort egg eight else end engine enjoy enough error even evening ever every example explain eye face fact
fall false family far fast father feel few file final fine finish fire first fish five floor flower fly follow food
foot forget format four free fresh friend front fruit full function game get girl give glass go gold good grass great
green ground group grow hair half hand happen hard head health hear heart heavy hello help here high hill history hold
holiday home hope hospital hot hour house how hundred ice idea important inside interest into job journey jump just
keep key kitchen lake language large last late laugh lazy learn left letter library life light like line list listen
little live long look lose love lunch machine make man many map matter may me meaning meet memory message middle might
milk mind minute model moment money month moon more morning most mother mountain move much music must name nation
nature near need never new news next nice night nine noon north nothing now number object ocean offer office often once
one only open orange order other out output outside over page paper parent park part party passage pay people perhaps
person phone picture piece place plan plant play please pocket poem point poor possible power present pretty price
problem program public pull put Python question quick quite rain read ready real reason red remember repeat report
response rest result return rich right rise road rock room round run same say science sea season second secret seem
send sentence serve set seven shall ship shoe shop short should show side simple since sister sit six sky sleep slow
smile snow soft some something song soon sound south space speak special spring stand star start state stay step still
stone stop store story strange string strong study such sugar sum summer sun sure sweet system table take talk tea team
tell ten test text than thank them then these thing think those though thought three through ticket time tiny today
together tomorrow tonight too tool top town train travel tree trip true try turn two type under understand until up us
use user usual value very voice wait walk wall want warm wash water way weather week welcome well west when where which
while white who whole why wide wind window winter wish without woman wonder wood word work world write wrong year yellow
yes yesterday yet zero
"""
_CONTRACTIONS = "I'm I'll I've don't doesn't didn't can't won't isn't it's that's let's we're you're they'd"

FUNCTION_WORDS, COMMON, CONTRACTIONS = map(str.split, (_FUNCTION_WORDS, _COMMON, _CONTRACTIONS))
PREFIXES = ("un", "re", "in", "dis", "pre", "over", "con", "ex")
SUFFIXES = ("s", "s", "s", "ed", "ed", "ing", "ing", "ly", "er", "est", "'s", "tion", "ment", "ness", "able", "al", "y")
CITIES = (
    *("Paris", "London", "Berlin", "Tokyo", "Rome", "Madrid", "Beijing", "Sydney", "Boston", "Vienna", "Moscow"),
    *("Delhi", "Toronto", "Seoul", "Chicago", "New York", "San Francisco", "San Francisco, CA", "Paris, France"),
)
