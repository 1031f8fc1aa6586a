"""Teaches Moorage a syntax for tool calls that is not built in:

    <actions>
    <action tool="get_tide">
    <input key="port">Oslo</input>
    <input key="days">2</input>
    </action>
    </actions>

From this description, Moorage recognises the models whose chat templates write calls so, parses their replies
for every API, and enforces `tool_choice` with a grammar.
"""

from moorage import sdk

manifest = sdk.Manifest(requires=">=0.3")

ACTIONS = sdk.CallSyntax(
    family="Actions",
    opening="<actions>\n",
    before='<action tool="',
    after_name='">\n',
    arguments=sdk.TaggedArguments(before_key='<input key="', before_value='">', after_value="</input>\n"),
    after="</action>",
    separator="\n",
    closing="\n</actions>",
)


@sdk.hookimpl
def moorage_register_syntaxes():
    return [ACTIONS]
